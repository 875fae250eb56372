root_dir: ${hydra:runtime.cwd}
output_dir: ${hydra:runtime.output_dir}
