import os

# Tests run more threads than there are cores, so none may spin while it waits for the others.
# OpenMP reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
