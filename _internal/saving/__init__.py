"""Saving a run: checkpoints, the way back from them, and the export. ckpt.py has the format itself.

writing.py    one checkpoint, written by all ranks together
saver.py      when the loop saves: at once, in the background, or before an error ends the run
sigterm.py    a last save by a thread, if the process is about to be killed within a step
resuming.py   the newest checkpoint that is whole
exporting.py  which checkpoint is exported, and its way into export/
"""
