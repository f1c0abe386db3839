"""The measurements that make a record of one run."""
