"""A training run in its folder. ckpt.py has the checkpoints' format, and puretune/folder.py the folder's paths.

opening.py      start the process, plan the job, and lock the folder unless it holds another run
branching.py    begin from another run's checkpoint, as a branch or as its model
beginning.py    say and record what will happen; a dry run; a run that has finished already
reranking.py    a resume with other validation sets or rewards
checkpoints.py  what a run puts into a checkpoint, and the state that it starts from
watching.py     the built-in hooks, and what the loop tells the hooks of a step
saver.py        when the loop saves: at once, in the background, or before an error ends the run
sigterm.py      a last save by a thread, if the process is about to be killed within a step
ending.py       the export, and a run's last lines
"""
