from tests.detection.conftest import attacked, incidents, model, model_file  # noqa: F401
