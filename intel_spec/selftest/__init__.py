"""`intel-spec selftest`: does a device give the right logits, and how fast?"""
