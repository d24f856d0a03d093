"""The rank's process: device, process group, threads, precision and dense gradient sync."""
