"""The tensor and parameter subclasses that stand for a sharded table, and the ops they allow."""
