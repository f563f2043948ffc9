"""`python -m tfdist.average`."""

from collections.abc import Sequence

from tfdist import flags
from tfdist.checkpoint import average, file, folder
from tfdist.errors import UsageError
from tfdist.files import user_path
from tfdist.flags.commands import Average
from tfdist.trainer.commands import shell


@shell.command
def main(argv: Sequence[str]) -> int:
    options, notices = flags.parse_only(argv, Average)
    found = list(folder.numbered(user_path(options.restore_path)).values())
    paths = found[: max(0, len(found) - options.discard_last)][-(options.N or 0) :]
    if not paths:
        raise UsageError(
            f"{options.restore_path!r} has {len(found)} checkpoints, which leaves none to average. "
            "Check --restore-path and --discard-last."
        )
    target = folder.named(user_path(options.filename))
    if target.exists():
        raise UsageError(f"{target} exists. Change --filename, or remove it.")
    is_mean = options.mode == "mean"
    file.write(
        average.mean(paths) if is_mean else average.exponential(paths, options.decay), target
    )
    done = f"Saved the average of {len(paths)} checkpoints, {paths[0].stem} to {paths[-1].stem}"
    print(*notices, f"{done}, as {target}", sep="\n")
    return 0
