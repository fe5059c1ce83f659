"""Disks, buckets and the Hub, and how an output is put in place safely."""
