"""From a model's predictions to figures, tables and pages."""

lazy from scoring.figures import overall, score
lazy from scoring.predictions import Prediction, pick_explainers, predict, test
lazy from scoring.report import table
lazy from scoring.views import Explanation, Unread, page
