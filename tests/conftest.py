import hypothesis
from hypothesis.internal.conjecture import providers

pytest_plugins = ["pytester", "pytest_workbench"]  # also where the package is not installed

# Hypothesis draws constants from the modules that are loaded, so a test's examples would depend on which others run. No
# public setting turns that off.
providers.is_local_module_file = lambda path: False
hypothesis.settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("repeatable")
