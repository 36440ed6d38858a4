"""The edges of the program, one in each file. Their names can also be imported from here."""

from safeio.atomic import aside, atomic_folder, crc32, lock, remove_folder, sync, to_json, write_json, write_text
from safeio.errors import UserError, exit_on_user_error, require
from safeio.terminal import printable, say, warn
from safeio.text import open_text, read_json, read_text
