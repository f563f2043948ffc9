"""KerasHub's families under tensor parallelism, with no change to them."""

import keras
import numpy as np
from keras_hub import models

import tfdist
from tests.support import oracle, workers
from tests.test_partition import gathering
from tfdist.sharding.layout import layout_of

_SIZES = {"vocabulary_size": 97, "num_layers": 1, "hidden_dim": 16, "intermediate_dim": 48}
_GROUPED = {**_SIZES, "num_query_heads": 4, "num_key_value_heads": 2}
_PLAIN = {**_SIZES, "num_heads": 4, "max_sequence_length": 6, "dropout": 0}

FAMILIES = {
    "GPT-2": lambda: models.GPT2CausalLM(models.GPT2Backbone(**_PLAIN)),
    "Llama": lambda: models.LlamaCausalLM(models.LlamaBackbone(**_GROUPED)),
    "Mistral": lambda: models.MistralCausalLM(models.MistralBackbone(**_GROUPED, sliding_window=3)),
    "Qwen3": lambda: models.Qwen3CausalLM(models.Qwen3Backbone(**_GROUPED, head_dim=4)),
    "Gemma": lambda: models.GemmaCausalLM(models.GemmaBackbone(**_GROUPED, head_dim=4)),
    "BERT": lambda: models.BertTextClassifier(models.BertBackbone(**_PLAIN), 3, dropout=0),
    "ViT": lambda: models.ViTImageClassifier(models.ViTBackbone((8, 8, 1), 2, 2, 4, 16, 48), 3),
}


def data(family, rows=6):
    draw = np.random.default_rng(0)
    ids, mask = (
        draw.integers(0, 97, (2, rows, 6), "int32"),
        np.arange(6) < draw.integers(2, 7, (rows, 1)),
    )
    x = {"token_ids": ids[0], "padding_mask": mask.astype("int32")}
    if family == "ViT":
        return draw.normal(size=(rows, 8, 8, 1)).astype("float32"), np.arange(rows) % 3
    if family == "BERT":
        return x | {"segment_ids": ids[1] % 2}, np.arange(rows) % 3
    return x, ids[1], mask.astype("float32")


def compiled(family, lora_rank):
    keras.utils.set_random_seed(1)
    model = FAMILIES[family]()
    if lora_rank:
        model.backbone.enable_lora(lora_rank)
    sampling = {"sampler": "greedy"} if hasattr(model, "generate") else {}
    model.compile(oracle.sgd(), jit_compile=False, **sampling)
    return model


class FamiliesTest(oracle.TestCase):
    @workers.on_each(
        (2, "Llama", 0),
        *workers.extra(*((2, name, 0) for name in FAMILIES if name != "Llama")),
        *workers.extra((2, "Gemma", 2), (3, "Llama", 2)),
    )
    def test_a_family_trains_on_slices_as_on_one_device(self, family, lora_rank):
        with tfdist.MeshStrategy(tensor=self.size, min_shard_size=0).scope():
            model = compiled(family, lora_rank)
        ref, batches = compiled(family, lora_rank), oracle.batched(data(family), 4)
        with gathering() as gathered:
            history = oracle.fit("model.fit", model, batches)
        self.assertSame(history, oracle.fit("model.fit", ref, batches))
        self.assertSame(model.get_weights(), ref.get_weights())
        held = sum(layout_of(weight).local_size for weight in model.weights)
        self.assertLess(held, 0.6 * model.count_params())
        self.assertEmpty([x for x in gathered if x.shape.is_fully_defined()])  # no weight has rows
        if self.size == 2:
            self.assertEmpty(gathered)
        if lora_rank or family == "Llama":
            prompt = data(family, 1)[0]
            self.assertAllEqual(
                *(each.generate(prompt, stop_token_ids=None)["token_ids"] for each in (model, ref))
            )
