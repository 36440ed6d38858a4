"""Pictures in rows. A run on text alone needs none of this. docs/images.md is the guide.

records.py     finds a record's pictures, and leaves marks in their places
sources.py     reads and checks one picture
processing.py  a model's image processor: the pixels and the tokens for a picture
marking.py     rows with pictures to tokens, around any of prepare/'s readings
tower.py       the image tower as a stage, and its output in place of the picture's embeddings
comparing.py   such rows as transformers takes them, for verify.py

What a row keeps of a picture is plain data, in _internal/picture.py. transformers and Pillow are imported only once a
row has a picture.
"""
