"""python -m emulator COMMAND...: runs the command on this machine's GPUs, or on emulated ones if it has none."""

import os
import subprocess
import sys

from emulator import GPUS, with_emulator

environment = dict(os.environ)
if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
    print(f"PyTorch sees no GPU here, so this runs on {GPUS} emulated ones. The CPU does their work.", flush=True)
    environment = with_emulator(environment)
os.execvpe(sys.argv[1], sys.argv[1:], environment)
