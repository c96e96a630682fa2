"""What REFER is compared with: the paper's other methods, and explainers that need no training.

To add a method, subclass `Method` and list it in `METHODS`.
To add an explainer, list it in `EXPLAINERS`.
"""

from baselines.explainers import EXPLAINERS, Explainer
from baselines.fitted import L2E, Fitted
from baselines.methods import (
    A2R,
    FRESH,
    SGT,
    Baseline,
    Judge,
    PaperREFER,
    Plain,
    UnirexDLM,
    UnirexSLM,
)
from method import Method
from pte import EtP, PtE
from refer import REFER

METHODS: dict[str, type[Method]] = {
    "refer": REFER,
    "refer-paper": PaperREFER,
    "unirex-dlm": UnirexDLM,
    "unirex-slm": UnirexSLM,
    "sgt": SGT,
    "fresh": FRESH,
    "a2r": A2R,
    "plain": Plain,
    "fitted": Fitted,
    "l2e": L2E,
    "judge": Judge,
    "pte": PtE,
    "etp": EtP,
}
