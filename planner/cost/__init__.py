"""Estimates of a placement: each rank's memory, traffic and step time."""
