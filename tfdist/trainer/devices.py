"""Sets up TensorFlow and its devices. Importing this module does not load it."""

import contextlib
import gc
import os
import subprocess
import sys
from collections.abc import Iterator

from tfdist.errors import UsageError
from tfdist.flags import Config
from tfdist.flags.option import spelt
from tfdist.runtime import cluster, quiet
from tfdist.runtime.launch import cores

_FOR_GPUS = ("on_demand", "available_memory_proportion", "enable_half_partials")
_FOR_FLOAT16 = ("enable_half_partials", "saturate_on_overflow")
_WORKSPACES = ("TF_CUDNN_WORKSPACE_LIMIT_IN_MB", "TF_CUBLAS_WORKSPACE_LIMIT_IN_MB")


def start(config: Config, place: cluster.Cluster) -> Config:
    """Loads TensorFlow. Returns the options with all that depends on the devices settled."""
    if config.device.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    gpus = load_tensorflow()
    values = config.values()
    if gpus or (config.device.select_ipu != "AUTO" and not config.sources.dry_run):
        _claim(config, place, gpus)
    precision = config.precision.precision or ("16.32" if gpus else "32.32")
    idle = {name: "on a GPU" for name in _FOR_GPUS if values[name] and not gpus}
    idle |= {name: "in float16" for name in _FOR_FLOAT16 if values[name] and precision == "32.32"}
    notices = [f"{spelt(name)} has no effect: it applies only {idle[name]}." for name in idle]
    saturates = config.precision.saturate_on_overflow and precision != "32.32"
    return config.changed(*notices, precision=precision, saturate_on_overflow=saturates)


def load_tensorflow() -> list[object]:
    """Imports TensorFlow without its start-up log, and returns the GPUs that it can use."""
    cores.prefer_fast_kernels()
    with quiet.importing(), _without_collecting():
        import tensorflow as tf

        return tf.config.list_physical_devices("GPU")


def _claim(config: Config, place: cluster.Cluster, gpus: list[object]) -> None:
    import tensorflow as tf

    options = config.device
    if isinstance(options.select_ipu, int):
        index = options.select_ipu + place.local_rank
        if index >= len(gpus):
            raise UsageError(
                f"There is no GPU {index}: this host has {len(gpus)}. See --select-ipu."
            )
        tf.config.set_visible_devices(gpus[index], "GPU")
    for gpu in gpus if options.on_demand else ():
        tf.config.experimental.set_memory_growth(gpu, True)
    # TensorFlow reads these when it first runs a convolution or a matrix product.
    if config.precision.enable_half_partials:
        os.environ.update({f"TF_FP16_{op}_USE_FP32_COMPUTE": "0" for op in ("CONV", "MATMUL")})
    if shares := options.available_memory_proportion:
        slices = config.workers.tensor_parallel
        stage, total = place.rank // slices % config.pipeline.shards, _gpu_mebibytes()
        mine = shares * 2 if len(shares) == 1 else shares[2 * stage : 2 * stage + 2]
        for name, share in zip(_WORKSPACES, mine, strict=True):
            os.environ[name] = str(int(share * total))


def _gpu_mebibytes() -> int:
    """The memory of the smallest GPU. TensorFlow reports it only after allocating it."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        return min(map(int, subprocess.check_output(query, text=True, timeout=60).split()))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise UsageError(
            f"nvidia-smi did not give the GPU's memory ({error}). Give "
            "--available-memory-proportion with no value, to turn it off."
        ) from None


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Pauses the garbage collector, which takes a third of TensorFlow's import time in vain."""
    if "tensorflow" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
