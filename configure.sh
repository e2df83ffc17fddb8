#!/usr/bin/env bash
# Finds the active Python's TensorFlow, and CUDA if there is one, and tells Bazel. Asks nothing.
# Set PYTHON to use another interpreter.
set -euo pipefail
python=${PYTHON:-python3}

TF_CPP_MIN_LOG_LEVEL=3 "$python" - "$(dirname "$0")/.configure.bazelrc" <<'PYTHON'
import pathlib
import shlex
import sys

try:
    import tensorflow as tf
except ImportError as error:
    sys.exit(
        f"configure.sh: {sys.executable} cannot import TensorFlow ({error}).\n"
        "Install it with `pip install tensorflow`, or set PYTHON to an interpreter that has it."
    )

flags = tf.sysconfig.get_compile_flags()
settings = {
    "TF_ROOT": tf.sysconfig.get_lib(),
    "TF_VERSION": tf.__version__,
    "TF_DEFINES": ",".join(flag[2:] for flag in flags if flag.startswith("-D")),
}
pathlib.Path(sys.argv[1]).write_text(
    "".join(f"common {shlex.quote(f'--repo_env={k}={v}')}\n" for k, v in settings.items())
)
print(f"Python:     {sys.version.split()[0]} at {sys.executable}")
print(f"TensorFlow: {tf.__version__} at {settings['TF_ROOT']}")
PYTHON

if nvcc=$(PATH="${CUDA_HOME:+$CUDA_HOME/bin:}$PATH:/usr/local/cuda/bin" command -v nvcc); then
  release=$("$nvcc" --version | sed -n 's/.*release \([0-9.]*\).*/\1/p') || release=unusable
  echo "CUDA:       $release at $nvcc (not used: the kernels are CPU only)"
else
  echo "CUDA:       not found"
fi
