"""The rank's process: device, process group, threads, streams, precision and gradient sync."""
