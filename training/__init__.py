"""What the loop in train.py calls: its rows, schedule, optimiser, validation and journal."""

from training.journal import Journal, read_out, stop_requests
from training.optimizer import make_optimizer, make_scaler
from training.results import choose_threshold, finish, show_again, validate
from training.rows import load, prepare, suit_to_rows
from training.schedule import Schedule, in_parts
