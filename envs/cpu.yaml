# For `snakemake --software-deployment-method conda`. Stagewise itself comes from the run that starts the job.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.11
  - pytorch-cpu >=2.6
  - beautifulsoup4 >=4.13
  - grandalf >=0.7
  - huggingface_hub >=0.30
  - jinja2 >=3.1
  - lightning >=2.6,<2.7
  - numpy >=1.26
  - omegaconf >=2.3
  - psutil >=5.9
  - pyarrow >=15
  - pydantic >=2.9
  - pyyaml >=6
  - safetensors >=0.5
  - threadpoolctl >=3.1
  - torchdata >=0.11
  - torchmetrics >=1.6
  - tqdm >=4.60
  - typing_extensions >=4.4
  - webencodings >=0.5
  - tensorboard
  - wandb
  # For tables and ONNX. Add what your own code imports.
  - onnx >=1.17
  - onnxruntime >=1.20
  - onnxscript >=0.3
  - scikit-learn >=1.5
