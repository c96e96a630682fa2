"""From a user's file to tensors: to records, to examples, to tokens, to batches."""

from formats.columns import TEXT_COLUMNS, Rules
from formats.examples import NLI_LABELS, NO_LABEL, NON_ENTAILMENT, Dataset, Example, Shape
from formats.labels import read_file
from formats.splits import read_dataset, split_files
lazy from formats.batches import Batch, Row, Schema, by_length, collate, encode, within_budget
lazy from formats.exact import ExactTokenizer
lazy from formats.tokenizer import Tokenizer
