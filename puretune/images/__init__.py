"""Pictures in rows. A run on text alone needs none of this. docs/images.md is the guide.

sources.py     finds a record's pictures, and reads and checks each one
processing.py  a model's image processor: the pixels and the tokens for a picture
marking.py     extends any of prepare/'s readings to rows with pictures
tower.py       the image tower as a stage, whose output replaces the embeddings of a picture's tokens

A row keeps only plain data about a picture, which layers/pictures.py defines. transformers and Pillow are imported only
once a row has a picture.
"""
