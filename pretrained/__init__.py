"""Public checkpoints, by hub name or folder, into our networks and our tokenizer."""

from pretrained.classifiers import class_names, load_head, make_head
from pretrained.hub import load_tokenizer
from pretrained.networks import load_encoder, load_t5
