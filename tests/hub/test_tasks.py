"""KerasHub's tasks, with tiny random backbones, against the same task on one device."""

import keras
import keras_hub
import numpy as np
import tensorflow as tf

from tests.support import oracle, workers
from tests.support.oracle import batched, fit, sgd
from tests.support.workers import extra
from tfdist.optimizers import Accumulate, Shard

WORDS = ["ash", "birch", "cedar", "elm", "fir", "oak"]
RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(RANDOM.choice(WORDS, length)) for length in RANDOM.integers(1, 5, 12)]
LABELS = RANDOM.integers(0, 2, 12).astype("int32")
PICTURES = RANDOM.uniform(0, 255, (12, 8, 8, 3)).astype("float32")


def text_classifier():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = keras_hub.models.BertTokenizer(vocabulary)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=6)
    backbone = keras_hub.models.BertBackbone(len(vocabulary), 1, 1, 4, 4, 0.0, 6)
    return keras_hub.models.BertTextClassifier(backbone, 2, preprocessor, dropout=0.0)


def image_classifier():
    converter = keras_hub.layers.ImageConverter(image_size=(4, 4), scale=1 / 255)
    preprocessor = keras_hub.models.ImageClassifierPreprocessor(converter)
    backbone = keras_hub.models.VGGBackbone([1], [2], image_shape=(None, None, 3))
    return keras_hub.models.ImageClassifier(backbone, 2, preprocessor)


class TasksTest(oracle.TestCase):
    def pair(self, build, steps, wrap=lambda inner: inner):
        """The task under the strategy, and on one device."""

        def optimizer():
            return wrap(Accumulate(sgd(), steps) if steps > 1 else sgd())

        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return self.distributed(build, optimizer, loss), oracle.reference(build, sgd, loss)

    def shards(self, data, rows):
        """Each worker's own runs of the global batches of so many `rows`."""

        def mine(context):
            own = batched(data, rows // context.num_input_pipelines)
            return own.shard(context.num_input_pipelines, context.input_pipeline_id)

        return self.strategy.distribute_datasets_from_function(mine)

    @workers.on_each((2, 2, False), (3, 1, True), *extra((3, 1, False), (2, 2, True)))
    def test_tfdist_fit_applies_the_preprocessor(self, steps, is_text):
        build, rows = (text_classifier, TEXTS) if is_text else (image_classifier, PICTURES)
        (model, ref), data = self.pair(build, steps), (rows, LABELS)
        ours, whole = batched(data, 6 // steps), batched(data, 6)
        self.assertTrainsLike("tfdist.fit", model, ours, ref, whole, validation_data=data)
        self.assertSame(model.predict_on_batch(rows), ref.predict_on_batch(rows))

    @workers.on_each((2, 1), *extra((3, 2)))
    @workers.extra_test
    def test_every_loop_takes_shards_of_strings(self, steps):
        (model, ref), data = self.pair(text_classifier, steps), (TEXTS, LABELS)
        whole, shards = batched(data, 6 * steps), self.shards(data, 6)
        for loop, options in (("model.fit", {"class_weight": {0: 1, 1: 3}}), ("tfdist.fit", {})):
            expected = fit("model.fit", ref, whole, validation_data=whole, **options)
            history = fit(
                loop, model, shards, updates=2 // steps, validation_data=shards, **options
            )
            self.assertSame(history, expected)
            self.assertSameState(model, ref)
        self.assertSame(model.evaluate(shards, verbose=0), ref.evaluate(whole, verbose=0))
        self.assertSame(
            model.predict(self.shards(TEXTS, 6), verbose=0), ref.predict(TEXTS, verbose=0)
        )

    @workers.on_each((3, 2, Shard), *extra((2, 1, Shard), (2, 2, None), (3, 1, None)))
    @workers.extra_test
    def test_e12_all_workers_save_a_preset_at_once(self, steps, wrap):
        model, _ = self.pair(text_classifier, steps, wrap or (lambda inner: inner))
        model.fit(TEXTS, LABELS, batch_size=6, verbose=0)
        outputs = model.predict(TEXTS, verbose=0)
        for _ in range(2):
            model.save_to_preset(str(self.folder / "task"))
            model.backbone.save_to_preset(preset_dir=self.folder / "backbone")
        self.everyones("written")
        self.assertEmpty(list(self.folder.rglob(".*")))
        loaded = keras_hub.models.TextClassifier.from_preset(str(self.folder / "task"))
        self.assertSame(loaded.predict_on_batch(tf.constant(TEXTS)), outputs)
        backbone = keras_hub.models.Backbone.from_preset(str(self.folder / "backbone"))
        self.assertIdentical(backbone.get_weights(), model.backbone.get_weights())
