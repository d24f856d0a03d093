import os

# Triton reads this when it is imported, and the workers' server imports it with torch.
os.environ["TRITON_INTERPRET"] = "1"
