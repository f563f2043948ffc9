"""Binds a model to a strategy, so that Keras's own `fit`, `evaluate` and `predict` run our step.

A bound model stays an instance of its own class, and saves as one. A few of its methods are
shadowed by instance attributes; docs/patches.md lists them.
"""

import contextlib
import functools
import gc
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import keras
import tensorflow as tf

from tfdist import graph, internals
from tfdist.engine import Step, batches, inputs, priority
from tfdist.engine.aggregator import MetricAggregator
from tfdist.engine.batches import Batch
from tfdist.engine.dataset import DistributedDataset, DistributedIterator
from tfdist.engine.splitter import BatchSplitter
from tfdist.engine.step import use_consensus
from tfdist.engine.strategy import Strategy
from tfdist.errors import UsageError
from tfdist.keras_compat import agreement, blocks, callbacks, predicting, tasks
from tfdist.keras_compat.blocks import Block
from tfdist.keras_compat.loop_state import KerasLoopState, LoopState
from tfdist.keras_compat.saving import Saver, saver_of
from tfdist.notices import Notices
from tfdist.optimizers.wrapper import Wrapper
from tfdist.overrides import override
from tfdist.sharding import state
from tfdist.sharding.layout import layout_of
from tfdist.types import Condition, Leaf, Logs, Nest

_ATTRIBUTE = "_tfdist_binding"

#: With this many variables, Grappler's second round takes seconds, and saves a few small ops.
_MANY_WEIGHTS = 64

P = ParamSpec("P")
T = TypeVar("T")

#: What Keras passes to a train or test function: a block of steps, or an iterator over batches.
_Input: TypeAlias = Block | Iterator[Nest]


def bind(model: keras.Model, strategy: Strategy) -> "ModelBinding":
    binding = binding_of(model)
    return binding if binding and binding.strategy is strategy else ModelBinding(model, strategy)


def binding_of(model: keras.Model) -> "ModelBinding | None":
    return vars(model).get(_ATTRIBUTE)


def binding_in_training(model: keras.Model, callback: str) -> "ModelBinding":
    binding = binding_of(model)
    if binding is None or binding.loop_state is None:
        raise UsageError(
            f"{callback} needs one of tfdist's strategies, which may have a single worker. "
            "Build and compile the model inside `with strategy.scope():`."
        )
    return binding


class ModelBinding:
    """Connects one model to one strategy, and builds its step and its traced functions.

    Attributes:
        checksum: Compares the model's replicated state between the workers.
        loop_state: The state of the running `model.fit` or `tfdist.fit`, if there is one.
    """

    def __init__(self, model: keras.Model, strategy: Strategy) -> None:
        self.model = model
        self.strategy = strategy
        self.saver = Saver(model, strategy)
        self.checksum = self.saver.checksum
        self.loop_state: LoopState | None = None
        self._splitter = BatchSplitter(strategy.replicas, strategy.mesh.replica, is_global=True)
        self._step: Step | None = None
        self._built_for: set[bool] = set()  # training, evaluation or both
        self._running: str | None = None
        self._batches_to_predict: float = math.inf
        self._has_started = False
        internals.set_strategy(model, strategy)
        vars(model).update(
            {
                _ATTRIBUTE: self,
                "compile": functools.partial(self._in_scope, "compile"),
                "load_weights": functools.partial(self._load, "load_weights"),
                "set_weights": functools.partial(self._load, "set_weights"),
                "fit": functools.partial(self._loop, "fit"),
                "evaluate": functools.partial(self._loop, "evaluate"),
                "predict": functools.partial(self._loop, "predict"),
                "predict_on_batch": self._predict_on_batch,
                "make_train_function": self._make_train_function,
                "make_test_function": self._make_test_function,
                "make_predict_function": self._make_predict_function,
                "reset_metrics": self._reset_metrics,
                internals.BUILD_FROM_INPUT: self._build_from_input,
                internals.FINAL_LOGS: self._final_logs,
            }
        )

    @property
    def step(self) -> Step:
        if self._step is None:
            self._step = self.strategy.step_of(self.model)
            self._flush = self.traced(self._step.flush)
            self._finish_update = self.traced(lambda: priority.finish_update(self.model))
            self._reset = self.traced(self._step.reset_metrics)
            self.synchronize()
        return self._step

    def forget_steps(self) -> None:
        self._step = None
        self._built_for.clear()

    def build(self, batch: Nest, training: bool) -> None:
        """Creates the model's variables from a batch, or from the specs of one."""
        if training in self._built_for:
            return
        model, optimizer = self.model, self.model.optimizer
        if training and self._step:  # made for evaluation, it lacks what only training builds
            self._step = model.train_function = model.test_function = None
        if optimizer:
            internals.move_optimizer(optimizer, self.strategy)
        # Keras builds on dense placeholders, which only a functional model is sure to accept.
        needs_trace = internals.graph_of(model) is None and any(
            map(_is_ragged, tf.nest.flatten(batch))
        )
        can_trace = self.strategy.traces_train_step and (needs_trace or not model.run_eagerly)
        with self.strategy.entered():
            has_call = type(model).call is not keras.Model.call  # a GAN or a VAE may have none
            if has_call and not (needs_trace and can_trace):
                internals.build(model, batch)
            self.strategy.place(model, batch)
            is_built = all(layer.built for layer in internals.layers(model))
            # What is used only in training, or only by a custom step, is built by tracing that.
            if can_trace and (needs_trace or not is_built):
                step = model.train_step if training else model.test_step
                trace = tf.function(lambda data: self.strategy.run(step, (data,)), autograph=False)
                trace.get_concrete_function(batch)
                self.strategy.place(model, batch)
            elif training and optimizer and not optimizer.built and model.trainable_variables:
                optimizer.build(model.trainable_variables)
                self.strategy.place(model)
        for layer in internals.layers(model):  # such as a backbone that was made outside the scope
            if isinstance(layer, keras.Model) and not saver_of(layer):
                Saver(layer, self.strategy)
        self._built_for.add(training)

    def synchronize(self) -> None:
        """Broadcasts the chief's state. During training it first checks that all workers agree."""
        use_consensus(self.model)
        if self.loop_state is not None and self.loop_state.has_begun:
            self.checksum.require_equal("a call from a callback", at_consensus=True)
        agreement.synchronize(
            self.strategy.mesh, self.model, None if self._has_started else Notices()
        )
        self._has_started = True

    def finish_update(self) -> None:
        """Waits for the weights that the latest step has left on their way."""
        if priority.may_be_behind(self.model):
            self._finish_update()

    def check_training_input(self, iterator: DistributedIterator) -> None:
        needs_agreement = iterator.splitter.steady_rows is None and self.strategy.size > 1
        if self.step.is_asynchronous and needs_agreement:
            warnings.warn(
                "With this input the workers agree on every batch, so the slowest sets the pace "
                "of an asynchronous mode too. Give each an endless shard, in batches of a fixed "
                "size, through `strategy.distribute_datasets_from_function`.",
                stacklevel=1,
            )

    def traced(
        self, function: Callable[P, T], signature: Sequence[tf.TypeSpec] | None = None
    ) -> Callable[P, T]:
        """`function` as a graph, unless the model is compiled to run eagerly."""
        if not self.model.run_eagerly:
            options = {"input_signature": signature, "reduce_retracing": True}
            function = internals.own_function(_without_collection()(function), **options)
            if len(self.model.weights) >= _MANY_WEIGHTS:
                function = internals.optimizing_briefly()(function)
        return graph.plain_errors()(function)

    @contextlib.contextmanager
    def following(self, loop_state: LoopState) -> Iterator[None]:
        with priority.telling(self.model), override(self, "loop_state", loop_state), loop_state:
            yield

    def _stock(self, name: str) -> Callable[..., object]:
        return functools.partial(getattr(type(self.model), name), self.model)

    def _in_scope(self, name: str, *args: object, **kwargs: object) -> object:
        use_consensus(self.model)
        with self.strategy.entered():
            return self._stock(name)(*args, **kwargs)

    def _load(self, name: str, *args: object, **kwargs: object) -> object:
        model, optimizer = self.model, getattr(self.model, "optimizer", None)
        state.meet_holders(map(layout_of, model.weights), "loading weights")
        is_due = (
            name == "load_weights" and self.strategy.mesh.has_shards and model.trainable_variables
        )
        if is_due and isinstance(optimizer, Wrapper) and not optimizer.built:
            with self.strategy.entered():  # or it would keep its whole state until it is built
                optimizer.build(model.trainable_variables)
        return self._in_scope(name, *args, **kwargs)

    def _loop(self, name: str, *args: object, **kwargs: object) -> object:
        """Calls Keras's own `fit`, `evaluate` or `predict`, with this worker's callbacks."""
        use_consensus(self.model)
        call = _by_keyword(type(self.model), name, args, kwargs)
        if not self.strategy.is_chief:
            call["verbose"] = 0
        start = call.get("initial_epoch", 0), call.get("x")
        loop_state = KerasLoopState(self, *start) if name == "fit" else None
        with (
            self.following(loop_state) if loop_state is not None else contextlib.nullcontext(),
            callbacks.for_worker(self, name, call.get("callbacks")) as call["callbacks"],
            self._with_distributed_input(call),
            inputs.compared(),
            override(self, "_running", name),
            self._predicting(call.get("steps")) if name == "predict" else contextlib.nullcontext(),
        ):
            return self._stock(name)(**call)

    def _with_distributed_input(
        self, call: dict[str, Any]
    ) -> contextlib.AbstractContextManager[None]:
        """Replaces a call's distributed datasets with inputs that Keras accepts."""
        keys = "x", "validation_data"
        given = {key: call[key] for key in keys if isinstance(call.get(key), DistributedDataset)}
        if given and tasks.is_task(self.model):
            call.update({key: dataset.source for key, dataset in given.items()})
            return tasks.keeping_layout(self.strategy, list(given.values()))
        for key, dataset in given.items():
            if key == "x" and (weights := call.pop("class_weight", None)):
                dataset = dataset.with_source(internals.with_class_weight(dataset.source, weights))
            call[key] = internals.TFDatasetAdapter(dataset)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _predicting(self, steps: int | None) -> Iterator[None]:
        """Stops `predict` at `steps`, which Keras's last block of steps would overshoot."""
        with (
            override(self, "_batches_to_predict", steps if steps and steps > 0 else math.inf),
            override(self.model, "steps_per_execution", self.model.steps_per_execution),
        ):
            self._count_predicted(0)
            yield

    def _count_predicted(self, count: int) -> None:
        self._batches_to_predict -= count
        if 0 < self._batches_to_predict < self.model.steps_per_execution:
            self.model.steps_per_execution = self._batches_to_predict

    def _build_from_input(
        self, iterator: internals.TFEpochIterator | None = None, data_batch: Nest = None
    ) -> None:
        # Keras would read a batch, which a generator then lacks.
        training, group = self._running != "evaluate", self.strategy.replicas
        if iterator is None and training not in self._built_for:
            part = batches.part_of(_as_tensors(data_batch), group.rank, group.size)
            self.build(part.filled, training)
        elif iterator is not None:
            self.build(internals.input_spec(iterator), training)
            blocks.install(iterator, self.model.steps_per_execution)
            if self._running == "fit" and isinstance(self.loop_state, KerasLoopState):
                self.loop_state.input = iterator

    def _make_train_function(self, force: bool = False) -> None:
        if force or self.model.train_function is None:
            self.model.train_function = self._function(self.step.train, self.step.training)

    def _make_test_function(self, force: bool = False) -> None:
        if force or self.model.test_function is None:
            self.model.test_function = self._function(self.step.test, self.step.testing)

    def _function(
        self, step: Callable[[Batch], None], aggregator: MetricAggregator
    ) -> Callable[[_Input], Logs]:
        @self.traced
        def on_iterator(iterator: DistributedIterator, limit: tf.Tensor) -> tuple[tf.Tensor, Logs]:
            self.step.metrics.note_changes()
            done = iterator.consume_many(step, limit)
            if aggregator is self.step.testing:
                return done, aggregator.read()
            self.check_training_input(iterator)
            return done, self.step.progress()

        is_testing = aggregator is self.step.testing

        @self.traced
        def on_batch(data: Nest) -> tuple[Logs, Condition]:
            step(self._part_of(data))
            priority.finish_update(self.model)
            return aggregator.read(keep=True), self.checksum.differs(at_consensus=is_testing)

        constant = functools.cache(tf.constant)

        def function(block: _Input) -> Logs:
            if isinstance(block, DistributedIterator):
                block = Block(block, self.model.steps_per_execution)
            if not isinstance(block, Block):  # from a `*_on_batch` method
                logs, differs = on_batch(_as_tensors(next(block)))
                if differs:
                    name = "test_on_batch" if is_testing else "train_on_batch"
                    self.checksum.require_equal(f"the end of `{name}`", at_consensus=is_testing)
                return logs
            done, logs = on_iterator(block.parts, constant(block.length))
            state = self.loop_state if self._running == "fit" else None
            if not is_testing and (state is None or not state.leaves_weights_alone):
                self.finish_update()
            if not (count := int(done.numpy())):
                raise StopIteration
            if isinstance(state, KerasLoopState):
                state.advance(count)
            return logs

        return function

    def _part_of(self, data: Nest) -> Batch:
        return self._splitter.split(data)

    def _final_logs(self, logs: Logs) -> Logs:
        """Ends an epoch or an evaluation."""
        if self._running != "fit":
            return self.step.testing.read(keep=True)
        self.finish_update()
        if not self.model.stop_training:  # a later `fit` may go on where this one stops
            self._flush(self.step.training.pending)
        if isinstance(self.loop_state, KerasLoopState):
            self.loop_state.end_epoch(self.model.stop_training)
        use_consensus(self.model)
        return self.step.training.read(keep=True)

    def _reset_metrics(self) -> None:
        (self._reset if self._step else self._stock("reset_metrics"))()

    def _make_predict_function(self, force: bool = False) -> None:
        if force or self.model.predict_function is None:
            if self.model.built:
                self.strategy.place(self.model)
            self.model.predict_function = self._predict_function()

    def _predict_function(self) -> Callable[[list[Nest]], Nest]:
        on_parts = self.traced(lambda parts: predicting.predict(self.model, self.strategy, parts))

        @self.traced
        def on_batch(data: Nest) -> tuple[Nest, Condition]:
            outputs = predicting.predict(self.model, self.strategy, [self._part_of(data).data])
            return outputs, self.checksum.differs(at_consensus=True)

        is_placed = False

        def function(parts: list[Nest]) -> Nest:
            nonlocal is_placed
            if not is_placed:
                self.strategy.place(self.model, _as_tensors(parts[0]))
                is_placed = True
            if self._running != "predict_on_batch":
                self._count_predicted(len(parts))
                return on_parts(parts)
            outputs, differs = on_batch(_as_tensors(parts[0]))
            if differs:
                self.checksum.require_equal("the end of `predict_on_batch`", at_consensus=True)
            return outputs

        return function

    def _predict_on_batch(self, x: object) -> object:
        use_consensus(self.model)
        if self.model.predict_function is None:
            self._make_predict_function()
            self.synchronize()
        with override(self, "_running", "predict_on_batch"):
            return self._stock("predict_on_batch")(x)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Tracing makes millions of objects that stay alive, which Python would search many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _by_keyword(
    kind: type, name: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """The arguments of a call by name, also where a subclass hands `*args` on to Keras."""
    names: list[str] = []
    for owner in (kind, keras.Model):
        parameters = list(inspect.signature(getattr(owner, name)).parameters.values())[1:]
        names += [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD][len(names) :]
    if len(args) > len(names) or set(names[: len(args)]) & set(kwargs):
        raise TypeError(f"{name}() was given too many arguments, or one of them twice.")
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _is_ragged(leaf: object) -> bool:
    """Whether rows have their own lengths, as in a ragged or a sparse tensor, or its spec."""
    kinds = tf.RaggedTensor, tf.RaggedTensorSpec, tf.SparseTensor, tf.SparseTensorSpec
    return isinstance(leaf, kinds)


def _as_tensors(data: object) -> Nest:
    def convert(leaf: object) -> Leaf | None:
        return leaf if leaf is None or tf.is_tensor(leaf) else tf.convert_to_tensor(leaf)

    with graph.on_cpu():  # where a batch is compared and split
        return tf.nest.map_structure(convert, data)
