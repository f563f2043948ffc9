import re
from pathlib import Path

from setuptools import find_packages, setup

TEST = ["psutil", "pytest", "pytest-timeout", "pytest-xdist"]
DOCS = ["mkdocs>=1.6,<2", "mkdocstrings[python]"]

setup(
    name="tfdist",
    version=re.findall(r'__version__ = "(.+)"', Path("tfdist/__init__.py").read_text())[0],
    description="Distributed training for TensorFlow and Keras 3: any layout, same answer",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    # tfdist/models and tfdist/flags are links to the top-level folders, so those install
    # inside the package and never shadow a user's own models.py or flags.py.
    packages=find_packages(include=["tfdist", "tfdist.*"]),
    package_data={
        "tfdist": ["py.typed"],
        "tfdist.data": ["digits.csv.gz", "digits.txt"],
        "tfdist.flags": ["configs.yml"],
    },
    install_requires=[
        "absl-py>=2.1,<3",
        "cloudpickle>=3",
        "google-crc32c>=1.5",
        "importlib_resources>=6",  # tensorflow-datasets needs it and does not say so
        "keras>=3.13,<4",
        "matplotlib>=3.8,<4",
        "ml_dtypes>=0.4",
        "mpi4py>=4.1,<5",
        "mpich>=4.3,<6",
        "numpy>=2,<3",
        "pillow>=10.3",
        "pyyaml>=6,<7",
        "rich>=13",
        "safetensors>=0.4",
        "tensorflow>=2.20,<3",
        "tensorflow-datasets>=4.9.10,<5",
        "xxhash>=3",
    ],
    extras_require={
        "cuda": ["tensorflow[and-cuda]>=2.20,<3"],
        # Each KerasHub needs private names of Keras: 0.32.0 does not import on Keras 3.16.
        "hub": [
            "huggingface_hub>=0.25",
            "keras==3.15.1",
            "keras-hub==0.32.0",
            "tokenizers<1",
        ],
        "mlperf": ["mlperf-logging>=4.1"],
        "wandb": ["wandb>=0.19"],
        "test": TEST,
        "docs": DOCS,
        "dev": [
            *TEST,
            *DOCS,
            "build",
            "ipykernel",
            "nbclient",
            "mypy",
            "ruff",
            "setuptools>=70.1",
            "types-PyYAML",
        ],
    },
)
