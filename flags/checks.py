"""Combinations of options that make no sense."""

from collections.abc import Iterator

from tfdist.flags import exchange
from tfdist.flags.option import Values, spelt

#: Mutually exclusive pairs. Giving either one discards a configuration's values for both.
RIVALS = (
    ("batch_norm", "group_norm"),
    ("ckpts_per_epoch", "epochs_per_ckpt"),
    ("syncs_per_epoch", "epochs_per_sync"),
    ("generated_data", "synthetic_data"),
)


def problems(v: Values) -> Iterator[str]:
    def both(first: str, second: str) -> str:
        return f"{spelt(first)} and {spelt(second)} contradict each other. Keep one."

    if v["model_size"] and v["batch_norm"] == v["group_norm"]:
        yield both("batch_norm", "group_norm")
    if v["epochs_per_ckpt"] and v["ckpts_per_epoch"] != 1:
        yield both("ckpts_per_epoch", "epochs_per_ckpt")
    for first, second in RIVALS[2:]:
        if v[first] and v[second]:
            yield both(first, second)
    if v["cpu"] and v["select_ipu"] != "AUTO":
        yield both("cpu", "select_ipu")
    if v["dataset_benchmark"] and v["synthetic_data"]:
        yield both("dataset_benchmark", "synthetic_data")
    for name in ("fp_exceptions", "saturate_on_overflow"):
        if v[name] and v["loss_scaling"] == "dynamic":
            yield f"A dynamic loss scale finds its level by overflowing. Remove {spelt(name)}."
    if (v["mixup_alpha"] > 0 or v["cutmix_lambda"] < 1) and v["batch_size"] < 2:
        yield "Mixup and cutmix pair the images of a micro-batch. Raise --batch-size to 2 or more."
    if (v["weight_avg_N"] or v["weight_avg_exp"]) and not v["ckpts_per_epoch"]:
        yield "Weight averaging needs checkpoints. Raise --ckpts-per-epoch above 0."
    if (v["weight_avg_N"] or v["weight_avg_exp"]) and v["keep_ckpts"]:
        yield "Weight averaging needs the checkpoints that --keep-ckpts would remove. Keep one."
    span, replicas = v["BN_span"], v["replicas"]
    if span & (span - 1) or replicas % span:
        yield f"--BN-span {span} must be a power of 2 that divides the replicas, here {replicas}."
    if v["shard_optimizer"] and (v["algorithm"] != "allreduce" or v["group_mode"] == "periodic"):
        rival = "--algorithm" if v["algorithm"] != "allreduce" else "--group-mode periodic"
        yield (
            "--shard-optimizer splits slots that all replicas have alike, and with local updates "
            f"each has its own. Remove it, or {rival}."
        )
    yield from _elastic_problems(v) if v["min_replicas"] else ()
    yield from _fsdp_problems(v)
    yield from _pipeline_problems(v)
    yield from exchange.problems(v)


def _elastic_problems(v: Values) -> Iterator[str]:
    if v["min_replicas"] > v["replicas"]:
        yield f"--min-replicas {v['min_replicas']} is more than --replicas {v['replicas']}."
    bound = {
        "--algorithm": v["algorithm"] != "allreduce",
        "--group-size": v["group_size"],
        "--BN-span": v["BN_span"] > 1,
        "--split-by-class": v["split_by_class"],
        "--data-slice-idx": v["data_slice_idx"],
        "--mixup-alpha": v["mixup_alpha"],  # both mix the rows of one replica
        "--cutmix-lambda": v["cutmix_lambda"] < 1,
    }
    for flag in (flag for flag, is_given in bound.items() if is_given):
        yield f"{flag} needs a fixed number of replicas. Remove it, or --min-replicas."
    if v["no_logs"]:
        yield "--min-replicas goes on from a run directory. Remove --no-logs."
    if v["max_restarts"]:
        yield "With --min-replicas the run restarts by itself. Remove --max-restarts."


def _fsdp_problems(v: Values) -> Iterator[str]:
    if v["replicas"] % v["fsdp"]:
        yield f"--fsdp {v['fsdp']} does not divide the {v['replicas']} replicas."
    if v["fsdp"] > 1 and v["group_size"]:
        yield "--fsdp and --group-size both form groups. Keep one."
    if v["tensor_parallel"] > 1 and v["group_size"]:
        yield "A hierarchy has no tensor axis. Remove --tensor-parallel or --group-size."
    if v["fsdp"] > 1 and v["saturate_on_overflow"]:
        yield "--fsdp sums gradients before --saturate-on-overflow could clamp them. Keep one."


def _pipeline_problems(v: Values) -> Iterator[str]:
    shards, shares = v["shards"], len(v["available_memory_proportion"])
    if not v["pipeline"] and shards > 1:
        yield f"--shards {shards} needs --pipeline and --pipeline-splits."
    if (
        not v["pipeline"]
        and len(v.get("given_pipeline_splits", ())) > 1
        and "given_pipeline" not in v
    ):
        yield "Several --pipeline-splits need --pipeline."
    if shares > 1 and not (v["pipeline"] and shares == 2 * shards):
        yield (
            f"--available-memory-proportion has {shares} values. It takes one, or with --pipeline "
            f"two for each shard, here {2 * shards}."
        )
