"""From a model's predictions to figures, tables and pages."""

lazy from scoring.figures import overall, score
lazy from scoring.predictions import Prediction, pick_explainers, predict, test, usual_sizes
lazy from scoring.report import table
lazy from scoring.study import study_page
lazy from scoring.views import Explanation, Unread, as_csv, page
