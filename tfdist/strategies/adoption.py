"""Lets the stock `fit`, `evaluate` and `predict` of one model run our step.

An adopted model stays an instance of its own class, and saves as one. A few of its methods are
shadowed by attributes of the instance.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfdist import batches, graph, internals
from tfdist.batches import Batch
from tfdist.errors import UsageError
from tfdist.overrides import override
from tfdist.step import Step
from tfdist.step.meter import Meter
from tfdist.step.step import use_consensus
from tfdist.strategies import agreement, callbacks, predicting
from tfdist.strategies.course import Course, KerasCourse
from tfdist.strategies.dataset import DistributedDataset, DistributedIterator
from tfdist.strategies.saving import Saver

_ATTRIBUTE = "_tfdist_adoption"


def adopt(model: keras.Model, strategy: Any) -> "Adoption":
    adoption = adoption_of(model)
    return adoption if adoption and adoption.strategy is strategy else Adoption(model, strategy)


def adoption_of(model: keras.Model) -> "Adoption | None":
    return vars(model).get(_ATTRIBUTE)


def adoption_in_training(model: keras.Model, callback: str) -> "Adoption":
    adoption = adoption_of(model)
    if adoption is None or adoption.course is None:
        raise UsageError(
            f"{callback} needs one of tfdist's strategies, which may have a single worker. "
            "Build and compile the model inside `with strategy.scope():`."
        )
    return adoption


class Adoption:
    """The bond between a model and a strategy.

    Attributes:
        course: The call of `model.fit` or `tfdist.fit` that is under way, if there is one.
    """

    def __init__(self, model: keras.Model, strategy: Any) -> None:
        self.model = model
        self.strategy = strategy
        self.saver = Saver(model, strategy)
        self.course: Course | None = None
        self._step: Step | None = None
        self._built_for: set[bool] = set()  # training, evaluation or both
        self._running: str | None = None
        internals.set_strategy(model, strategy)
        vars(model).update(
            {
                _ATTRIBUTE: self,
                "compile": functools.partial(self._in_scope, "compile"),
                "load_weights": functools.partial(self._load, "load_weights"),
                "set_weights": functools.partial(self._load, "set_weights"),
                "get_weights": self.saver.get_weights,
                "fit": functools.partial(self._loop, "fit"),
                "evaluate": functools.partial(self._loop, "evaluate"),
                "predict": functools.partial(self._loop, "predict"),
                "save": functools.partial(self.saver.save, "save"),
                "save_weights": functools.partial(self.saver.save, "save_weights"),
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
            self._reset = self.traced(self._step.reset_metrics)
            self.synchronize()
        return self._step

    def forget_steps(self) -> None:
        self._step = None
        self._built_for.clear()

    def build(self, batch: Any, training: bool) -> None:
        """Creates the model's variables from a batch, or from the specs of one."""
        if training in self._built_for:
            return
        model, optimizer = self.model, self.model.optimizer
        if training and self._step:  # made for evaluation, it lacks what only training builds
            self._step = model.train_function = model.test_function = None
        if optimizer:
            internals.move_optimizer(optimizer, self.strategy)
        with self.strategy.entered():
            if type(model).call is not keras.Model.call:  # a GAN or a VAE may have none
                internals.build(model, batch)
            self.strategy.place(model)
            is_built = all(layer.built for layer in internals.layers(model))
            # What is used only in training, or only by a custom step, is built by tracing that.
            if not is_built and self.strategy.traces_train_step and not model.run_eagerly:
                step = model.train_step if training else model.test_step
                trace = tf.function(lambda data: self.strategy.run(step, (data,)), autograph=False)
                trace.get_concrete_function(batch)
            elif training and optimizer and not optimizer.built and model.trainable_variables:
                optimizer.build(model.trainable_variables)
                self.strategy.place(model)
        self._built_for.add(training)

    def synchronize(self) -> None:
        use_consensus(self.model)
        agreement.synchronize(self.strategy, self.model)

    def check_training_input(self, iterator: DistributedIterator) -> None:
        is_dealt_together = iterator.dealer.steady_rows is None and self.strategy.size > 1
        if self.step.is_asynchronous and is_dealt_together:
            warnings.warn(
                "With this input the workers agree on every batch, so the slowest sets the pace "
                "of an asynchronous mode too. Give each an endless shard, in batches of a fixed "
                "size, through `strategy.distribute_datasets_from_function`.",
                stacklevel=1,
            )

    def traced(self, function: Callable[..., Any], signature: Any = None) -> Callable[..., Any]:
        """`function` as a graph, unless the model is compiled to run eagerly."""
        if not self.model.run_eagerly:
            function = tf.function(function, signature, autograph=False, reduce_retracing=True)
        return graph.plain_errors()(function)

    @contextlib.contextmanager
    def following(self, course: Course) -> Iterator[None]:
        with override(self, "course", course), course:
            yield

    def _stock(self, name: str) -> Callable[..., Any]:
        return functools.partial(getattr(type(self.model), name), self.model)

    def _in_scope(self, name: str, *args: Any, **kwargs: Any) -> Any:
        use_consensus(self.model)
        with self.strategy.entered():
            return self._stock(name)(*args, **kwargs)

    def _load(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self.strategy.before_loading(self.model)
        return self._in_scope(name, *args, **kwargs)

    def _loop(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Calls the stock loop with this worker's callbacks."""
        use_consensus(self.model)
        call = _by_keyword(type(self.model), name, args, kwargs)
        for key in ("x", "validation_data"):
            if isinstance(dataset := call.get(key), DistributedDataset):
                if key == "x" and (weights := call.pop("class_weight", None)):
                    dataset = dataset.with_source(
                        internals.with_class_weight(dataset.source, weights)
                    )
                call[key] = internals.TFDatasetAdapter(dataset)
        if not self.strategy.is_chief:
            call["verbose"] = 0
        limits = [call.get(key) for key in ("steps", "steps_per_epoch", "validation_steps")]
        course = KerasCourse(self, call.get("initial_epoch", 0)) if name == "fit" else None
        with (
            self.following(course) if course is not None else contextlib.nullcontext(),
            callbacks.for_worker(self, call.get("callbacks")) as call["callbacks"],
            override(self, "_running", name),
            override(self.model, "steps_per_execution", _block(self.model, limits)),
        ):
            return self._stock(name)(**call)

    def _build_from_input(self, iterator: Any = None, data_batch: Any = None) -> None:
        # Keras would read a batch, which a generator then lacks.
        batch = _as_tensors(data_batch) if iterator is None else internals.input_spec(iterator)
        self.build(batch, training=self._running != "evaluate")
        if self._running == "fit" and iterator is not None and isinstance(self.course, KerasCourse):
            self.course.input = iterator

    def _make_train_function(self, force: bool = False) -> None:
        if force or self.model.train_function is None:
            self.model.train_function = self._function(self.step.train, self.step.training)

    def _make_test_function(self, force: bool = False) -> None:
        if force or self.model.test_function is None:
            self.model.test_function = self._function(self.step.test, self.step.testing)

    def _function(self, step: Callable[[Batch], None], meter: Meter) -> Callable[[Any], Any]:
        @self.traced
        def on_iterator(iterator: DistributedIterator, limit: tf.Tensor) -> Any:
            done = iterator.deal_many(step, limit)
            if meter is self.step.testing:
                return done, meter.read()
            self.check_training_input(iterator)
            return done, self.step.progress()

        @self.traced
        def on_batch(data: Any) -> Any:
            step(self._part_of(data))
            return meter.read(keep=True)

        constant = functools.cache(tf.constant)

        def function(iterator: Any) -> Any:
            if not isinstance(iterator, DistributedIterator):  # from a `*_on_batch` method
                return on_batch(_as_tensors(next(iterator)))
            done, logs = on_iterator(iterator, constant(self.model.steps_per_execution))
            if not (count := int(done.numpy())):
                raise StopIteration
            if self._running == "fit" and isinstance(self.course, KerasCourse):
                self.course.advance(count)
            return logs

        return function

    def _part_of(self, data: Any) -> Batch:
        return batches.part_of(data, self.strategy.replicas.rank, self.strategy.replicas.size)

    def _final_logs(self, logs: Any) -> Any:
        """Ends an epoch or an evaluation."""
        if self._running != "fit":
            return self.step.testing.read(keep=True)
        if not self.model.stop_training:  # a later `fit` may go on where this one stops
            self._flush()
        if isinstance(self.course, KerasCourse):
            self.course.end_epoch(self.model.stop_training)
        use_consensus(self.model)
        return self.step.training.read(keep=True)

    def _reset_metrics(self) -> None:
        (self._reset if self._step else self._stock("reset_metrics"))()

    def _make_predict_function(self, force: bool = False) -> None:
        if force or self.model.predict_function is None:
            if self.model.built:
                self.strategy.place(self.model)
            self.model.predict_function = self.traced(
                lambda parts: predicting.predict(self.model, self.strategy, parts)
            )

    def _predict_on_batch(self, x: Any) -> Any:
        use_consensus(self.model)
        if self.model.predict_function is None:
            self._make_predict_function()
            self.synchronize()
        return self._stock("predict_on_batch")(self._part_of(_as_tensors(x)).data)


def _by_keyword(kind: type, name: str, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name, also where a subclass hands `*args` on to Keras."""
    names: list[str] = []
    for owner in (kind, keras.Model):
        parameters = list(inspect.signature(getattr(owner, name)).parameters.values())[1:]
        names += [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD][len(names) :]
    if len(args) > len(names) or set(names[: len(args)]) & set(kwargs):
        raise TypeError(f"{name}() was given too many arguments, or one of them twice.")
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _block(model: keras.Model, limits: list[int | None]) -> int:
    """The longest block up to `steps_per_execution` that divides the limits: Keras overshoots."""
    lengths = range(model.steps_per_execution, 0, -1)
    return next(
        n for n in lengths if all(limit % n == 0 for limit in limits if limit and limit > 0)
    )


def _as_tensors(data: Any) -> Any:
    def convert(leaf: Any) -> Any:
        return leaf if leaf is None or tf.is_tensor(leaf) else tf.convert_to_tensor(leaf)

    return tf.nest.map_structure(convert, data)
