"""A script here imports this first, so that it runs the code of the clone that it is in."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(1, str(ROOT))
