"""Makes Keras's callbacks, which know nothing of workers, act as they would on one device."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import keras

from tfdist import internals
from tfdist.comm.meeting import meet
from tfdist.engine.step import use_consensus
from tfdist.errors import UsageError
from tfdist.optimizers import Shard
from tfdist.optimizers.wrapper import find
from tfdist.overrides import override
from tfdist.types import Logs

if TYPE_CHECKING:
    from tfdist.keras_compat.binding import ModelBinding

_REPORTERS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)
_SAVERS = keras.callbacks.BackupAndRestore, keras.callbacks.ModelCheckpoint
_BATCH_HOOKS = "on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"


Callback: TypeAlias = keras.callbacks.Callback

#: What `fit` takes as `callbacks`.
Callbacks: TypeAlias = Callback | Sequence[Callback] | keras.callbacks.CallbackList | None


class Enclosing(keras.callbacks.Callback):
    """A callback that also acts before or after all the others, wherever it is in the list."""

    def before_train_begin(self, others: Sequence[Callback]) -> None:
        """Runs before any `on_train_begin`. `others` are this worker's, with the `History`."""

    def after_train_begin(self) -> None:
        """Runs after every `on_train_begin`."""

    def before_train_end(self) -> None:
        """Runs before any `on_train_end`."""


@contextlib.contextmanager
def for_worker(binding: "ModelBinding", loop: str, callbacks: Callbacks) -> Iterator[Callbacks]:
    """Yields this worker's callbacks for one call of `loop`. Collective."""
    listed = callbacks if isinstance(callbacks, keras.callbacks.CallbackList) else None
    given = list(listed.callbacks) if listed else keras.tree.flatten(callbacks or [])
    is_shared = binding.strategy.size > 1
    encloses = loop.endswith("fit") and any(isinstance(each, Enclosing) for each in given)
    is_stock = listed is None or type(listed) is keras.callbacks.CallbackList
    is_validation = any(isinstance(each, Lockstep) for each in given)  # called by `fit`
    if is_validation or not (is_shared or encloses):
        yield callbacks
        return
    with contextlib.ExitStack() as stack:
        if is_shared:
            given = _with_one_writer(binding, loop, given, stack)
        if encloses:
            has_history = listed or any(isinstance(c, keras.callbacks.History) for c in given)
            given = _enclosed(given if has_history else [*given, keras.callbacks.History()])
        if is_shared:
            given.append(Lockstep(binding, all(map(_leaves_weights_alone, given)) and is_stock))
        if listed:
            stack.enter_context(override(listed, "callbacks", given))
        yield listed or given


def _leaves_weights_alone(callback: Callback) -> bool:
    """Whether a callback is known not to use the weights between batches, unless it waits first."""

    def is_harmless(name: str) -> bool:
        hook = getattr(getattr(callback, name, None), "__func__", None)
        return any(hook is getattr(kind, name) for kind in harmless)

    harmless = [Callback, keras.callbacks.TerminateOnNaN, *_REPORTERS]
    if getattr(callback, "save_freq", None) == "epoch":
        harmless += _SAVERS
    if vars(type(callback)).get("LEAVES_WEIGHTS_ALONE"):  # a subclass may do anything
        harmless.append(type(callback))
    return all(map(is_harmless, _BATCH_HOOKS))


def _enclosed(given: list[Callback]) -> list[Callback]:
    """Puts the extra hooks of each `Enclosing` at the two ends of the list."""

    def ends(own: Enclosing) -> tuple[Callback, Callback]:
        first = keras.callbacks.LambdaCallback(
            on_train_begin=lambda logs: own.before_train_begin([c for c in given if c is not own]),
            on_train_end=lambda logs: own.before_train_end(),
        )
        return first, keras.callbacks.LambdaCallback(
            on_train_begin=lambda logs: own.after_train_begin()
        )

    firsts, lasts = zip(*(ends(each) for each in given if isinstance(each, Enclosing)), strict=True)
    return [*firsts, *given, *lasts]


def _with_one_writer(
    binding: "ModelBinding", loop: str, given: list[Callback], stack: contextlib.ExitStack
) -> list[Callback]:
    """Lets only the chief's callbacks report and write files, until `stack` is closed."""
    savers = [callback for callback in given if isinstance(callback, _SAVERS)]
    mine = [[isinstance(saver, _SAVERS[0]), saver.save_freq] for saver in savers]
    everyone = meet(binding.strategy.transport, f"`{loop}`, which is collective", mine)
    swaps = any(isinstance(callback, keras.callbacks.SwapEMAWeights) for callback in given)
    if swaps and find(getattr(binding.model, "optimizer", None), Shard):
        raise UsageError(
            "SwapEMAWeights needs all moving averages on each worker, and Shard splits them. "
            "Remove one: the model still ends its training with the averages."
        )
    if not binding.strategy.is_chief:
        given = [callback for callback in given if not isinstance(callback, _REPORTERS)]
        for callback in given:
            for name, replacement in _without_writing(binding, callback).items():
                stack.enter_context(override(callback, name, replacement))
    # A callback that only some workers have saves alone.
    for saver in savers if all(theirs == mine for theirs in everyone) else ():
        save = functools.partial(_compared, binding, getattr(saver, internals.SAVE_MODEL))
        stack.enter_context(override(saver, internals.SAVE_MODEL, save))
    return given


def _without_writing(binding: "ModelBinding", callback: Callback) -> dict[str, object]:
    """Attributes with which a callback writes no file, but still joins a collective save."""
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        return {internals.SAVE_MODEL: binding.saver.join, "delete_checkpoint": False}
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        save = getattr(callback, internals.SAVE_MODEL)
        return {internals.SAVE_MODEL: functools.partial(_muted, binding, save), "verbose": 0}
    return {}


def _muted(
    binding: "ModelBinding", save: Callable[..., None], *args: object, **kwargs: object
) -> None:
    with override(binding.saver, "writes_files", False):
        save(*args, **kwargs)


def _compared(
    binding: "ModelBinding", save: Callable[..., None], *args: object, **kwargs: object
) -> None:
    binding.checksum.require_equal("a save", at_consensus=False)
    save(*args, **kwargs)


class Lockstep(keras.callbacks.Callback):
    """Runs last. Makes the workers start equal and stop together, and checks them for drift."""

    def __init__(self, binding: "ModelBinding", leaves_weights_alone: bool) -> None:
        super().__init__()
        self._binding, self._leaves_weights_alone = binding, leaves_weights_alone
        self._group = binding.strategy.transport
        self._training = False
        self._wants_to_stop = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._training = True
        self._binding.synchronize()
        assert self._binding.loop_state is not None
        self._binding.loop_state.has_begun = True
        model = self._binding.model
        is_quiet = self._leaves_weights_alone and not self._binding.loop_state.input_has_hooks
        mine = [getattr(model, internals.INITIAL_EPOCH), is_quiet]
        epochs, flags = zip(*self._group.all_gather_object("the first epoch", mine), strict=True)
        self._binding.loop_state.leaves_weights_alone = all(flags)
        setattr(model, internals.INITIAL_EPOCH, epochs[0])

    def on_test_begin(self, logs: Logs | None = None) -> None:
        if not self._training:
            self._binding.synchronize()

    def on_predict_begin(self, logs: Logs | None = None) -> None:
        self._binding.synchronize()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        model = self._binding.model
        if self._binding.step.is_asynchronous:  # the workers next meet at the end of the epoch
            self._wants_to_stop |= model.stop_training
            model.stop_training = False
        else:
            self._agree("stop_training")

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        binding = self._binding
        assert binding.loop_state is not None
        if at_consensus := binding.loop_state.ends_epochs_at_consensus:
            use_consensus(binding.model)  # a callback may have trained since
        binding.checksum.require_equal("the end of an epoch", at_consensus)
        binding.model.stop_training |= self._wants_to_stop
        self._agree("stop_training")

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._agree("stop_evaluating")

    def on_predict_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._agree("stop_predicting")

    def _agree(self, flag: str) -> None:
        model = self._binding.model
        if self._group.largest(int(getattr(model, flag, False))):
            setattr(model, flag, True)
