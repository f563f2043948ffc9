"""KerasHub's tasks, fed raw strings and pixels, train as they do on one device."""

import functools

import keras
import numpy as np
from keras_hub import models

from tests.hub import presets, tiny
from tests.support import oracle, workers
from tests.support.oracle import fit, sgd
from tests.support.workers import extra
from tfdist.optimizers import Accumulate

ROWS, BATCH = 13, 6  # the last batch leaves all workers but one without a row


class TestCase(oracle.TestCase):
    def pair(self, build, optimizer=sgd, steps=1, **options):
        """A task under the strategy, and the same on one device. Both keep the task's own loss."""
        wrapped = (lambda: Accumulate(optimizer(), steps)) if steps > 1 else optimizer
        model = self.distributed(build, wrapped, "auto", **options)
        return model, oracle.compiled(build, optimizer, "auto", jit_compile=False, **options)


class TinyTest(TestCase):
    @workers.on_each((2, 0, 1), (2, 2, 2), *extra((2, 0, 2), (2, 2, 1), (3, 0, 1), (3, 2, 2)))
    def test_a1_a_causal_lm(self, lora_rank, steps):
        build = functools.partial(tiny.causal_lm, lora_rank)
        model, ref = self.pair(build, steps=steps, sampler="greedy")
        data, whole = tiny.texts(ROWS, BATCH // steps), tiny.texts(ROWS, BATCH)
        self.assertTrainsLike("model.fit", model, data, ref, whole, validation_data=whole)
        prompts = ["a b", "c"]
        self.assertEqual(model.generate(prompts, 8), ref.generate(prompts, 8))

    @workers.on(2, *extra(3))
    @workers.extra_test
    def test_a1_a_text_classifier(self):
        self.assertClassifiesLike(*self.pair(tiny.text_classifier), tiny.labelled_texts)

    @workers.on(2, *extra(3))
    def test_a1_an_image_classifier(self):
        self.assertClassifiesLike(*self.pair(tiny.image_classifier), tiny.labelled_images)

    def assertClassifiesLike(self, model, ref, source):
        data = source(ROWS, BATCH)
        self.assertTrainsLike("model.fit", model, data, ref, data, validation_data=data)
        raw, _ = next(iter(source(5, 5)))
        self.assertSame(model.predict(raw, verbose=0), ref.predict(raw, verbose=0))


def gpt2(lora_rank):
    backbone = models.Backbone.from_preset(presets.GPT2, dropout=0)
    if lora_rank:
        backbone.enable_lora(lora_rank)
    preprocessor = models.CausalLMPreprocessor.from_preset(presets.GPT2, sequence_length=8)
    return models.GPT2CausalLM(backbone, preprocessor)


def bert():
    backbone = models.Backbone.from_preset(presets.BERT, dropout=0)
    preprocessor = models.TextClassifierPreprocessor.from_preset(presets.BERT, sequence_length=8)
    return models.DistilBertTextClassifier(backbone, 3, preprocessor, dropout=0)


def resnet():
    """Its batch norm is frozen, and would otherwise see one worker's rows alone."""
    model = models.ImageClassifier.from_preset(presets.RESNET, num_classes=3)
    model.preprocessor.image_size = (64, 64)
    for layer in model.backbone.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False
    return model


class PretrainedTest(TestCase):
    def assertFineTunesLike(self, build, source, rate, steps=1):
        """Two updates. `assertAllClose` would hold many copies of such a model."""
        model, ref = self.pair(build, lambda: keras.optimizers.SGD(rate), steps)
        start = [weight.numpy() for weight in ref.trainable_weights]
        expected = fit("model.fit", ref, source(2 * BATCH, BATCH))
        self.assertSame(fit("model.fit", model, source(2 * BATCH, BATCH // steps)), expected)
        self.assertLess(_distance(model.weights, ref.weights), oracle.TOLERANCE)
        self.assertGreater(_distance(model.trainable_weights, start), 100 * oracle.TOLERANCE)

    @presets.needs(presets.GPT2)
    @workers.on(2)
    def test_distilgpt2_with_lora_and_accumulation(self):
        self.assertFineTunesLike(functools.partial(gpt2, 4), tiny.texts, 0.1, steps=2)

    @workers.extra_test
    @presets.needs(presets.GPT2)
    @workers.on(2)
    def test_distilgpt2(self):
        self.assertFineTunesLike(functools.partial(gpt2, 0), tiny.texts, 0.005)

    @workers.extra_test
    @presets.needs(presets.BERT)
    @workers.on(2)
    def test_distilbert(self):
        self.assertFineTunesLike(bert, tiny.labelled_texts, 0.05)

    @presets.needs(presets.RESNET)
    @workers.on(2)
    def test_resnet18(self):
        self.assertFineTunesLike(resnet, tiny.labelled_images, 0.002)


def _distance(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return np.max([np.abs(np.asarray(a) - np.asarray(b)).max() for a, b in pairs])
