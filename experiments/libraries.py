"""shap, lime and captum on a transformers classifier, each giving a score for every word.

They delete words, as we do, and their texts are classified in batches sorted by length.
"""

import re
from collections.abc import Sequence
from itertools import batched, compress
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from transformers import AutoModelForSequenceClassification, AutoTokenizer
lazy import shap  # type: ignore[import-untyped]
lazy from captum.attr import LayerIntegratedGradients  # type: ignore[import-untyped]
lazy from lime.lime_text import LimeTextExplainer  # type: ignore[import-untyped]

from hardware import autocast
from settings import IG_STEPS

BATCH = 128


class Libraries:
    def __init__(self, name: str, device: str, dtype: str) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForSequenceClassification.from_pretrained(name).to(device)
        self.device = device
        self.dtype = dtype

    @torch.no_grad()
    def probabilities(self, texts: Sequence[str]) -> ndarray:
        found = np.zeros((len(texts), self.model.config.num_labels))
        order = sorted(range(len(texts)), key=lambda i: len(texts[i].split()))
        with autocast(self.device, self.dtype):
            for part in batched(order, BATCH):
                chosen = [str(texts[i]) for i in part]
                inputs = self.tokenizer(chosen, padding=True, return_tensors="pt").to(self.device)
                found[list(part)] = self.model(**inputs).logits.float().softmax(1).cpu()
        return found

    def lime(self, text: str, label: int) -> ndarray:
        """At its default of 5,000 samples, but asked about every word and not the top ten."""
        n = len(text.split())
        explainer = LimeTextExplainer(
            split_expression=r"\s+", bow=False, mask_string="", random_state=0
        )
        found = explainer.explain_instance(text, self.probabilities, [label], num_features=n)
        weights = dict(found.as_map()[label])
        return np.array([weights[i] for i in range(n)])

    def shap(self, text: str, label: int) -> ndarray:
        """What it does with text by default: the partition explainer, with 500 evaluations."""

        def split(text: str, return_offsets_mapping: bool = True) -> dict:
            words = list(re.finditer(r"\S+", text))
            return {
                "input_ids": [word[0] for word in words],
                "offset_mapping": [word.span() for word in words],
            }

        masker = shap.maskers.Text(split)
        masker.mask_token = ""  # so that it deletes words; the constructor refuses an empty one
        explainer = shap.Explainer(self.probabilities, masker)
        return explainer([text], silent=True).values[0, :, label]

    def kernel_shap(self, text: str, label: int) -> ndarray:
        """Its form of the method that we have."""
        words = text.split()

        def of_cuts(cuts: ndarray) -> ndarray:
            return self.probabilities([" ".join(compress(words, cut)) for cut in cuts])[:, label]

        np.random.seed(0)
        explainer = shap.KernelExplainer(of_cuts, np.zeros((1, len(words))))
        return explainer.shap_values(np.ones(len(words)), l1_reg=False, silent=True)

    def integrated_gradients(self, text: str, label: int) -> ndarray:
        """From padding, in as many steps as ours, which are all one batch."""
        inputs = self.tokenizer(text.split(), is_split_into_words=True, return_tensors="pt")
        word = torch.tensor([-1 if i is None else i for i in inputs.word_ids()])
        ids = inputs["input_ids"].to(self.device)
        blank = ids.where(word.to(self.device) < 0, self.tokenizer.pad_token_id)
        method = LayerIntegratedGradients(
            lambda ids: self.model(ids).logits, self.model.get_input_embeddings()
        )
        with autocast(self.device, self.dtype):
            by_token = method.attribute(ids, blank, label, n_steps=IG_STEPS).sum(-1)[0].cpu()
        return np.bincount(word + 1, by_token.detach(), len(text.split()) + 1)[1:]
