import hypothesis

pytest_plugins = ["pytester", "pytest_workbench"]  # also where the package is not installed

hypothesis.settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("repeatable")
