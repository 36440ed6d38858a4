"""What several files or folders share, and users are not promised. Any name here may change in the next release.

docs/hacking.md lists the concerns, and the order in which they may import each other.
"""
