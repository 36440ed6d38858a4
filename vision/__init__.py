"""Pictures in rows. A run on text alone needs none of this. docs/images.md is the guide.

_records.py     finds a record's pictures, and leaves marks in their places
_files.py       reads and checks one picture
_processing.py  a model's image processor: the pixels and the tokens for a picture
_reading.py     rows with pictures to tokens, around any of prepare/'s readings
_picture.py     what a row keeps of a picture, and where that lies in a micro-batch
_tower.py       the image tower as a stage, and its output in place of the picture's embeddings
_comparing.py   such rows as transformers takes them, for verify.py

transformers and Pillow are imported only once a row has a picture.
"""
