"""The data set that the options name."""

from pathlib import Path
from typing import Any

from tfdist import data
from tfdist.errors import UsageError
from tfdist.files import user_path
from tfdist.flags import Config


def describe(config: Config) -> data.Description:
    return data.describe(config.data.dataset, _folder(config), **_extent(config))


def load(config: Config) -> data.ImageSet:
    options, seed = config.data, config.training.seed or 0
    if options.generated_data or options.synthetic_data:
        return data.generated(describe(config), seed)
    cache = not options.no_dataset_cache
    return data.load(options.dataset, _folder(config), seed=seed, cache=cache, **_extent(config))


def require_same_held_out(config: Config, images: data.ImageSet, record: dict[str, Any]) -> None:
    """Another seed would hold out images that the run of that `record` has trained on."""
    seed, earlier = config.training.seed or 0, record["seed"] or 0
    if images.is_split_by_seed and seed != earlier:
        raise UsageError(
            f"Seed {earlier} chose the run's held-out images, and it has trained on most of those "
            f"of seed {seed}. Remove --seed."
        )


def _folder(config: Config) -> Path | None:
    return user_path(config.data.data_dir) if config.data.data_dir else None


def _extent(config: Config) -> dict[str, Any]:
    options = config.data
    return {"image_size": options.image_size, "percentage": options.dataset_percentage_to_use}
