"""What the machine has room for, and what a step needs: counted on the meta device, before any weight is loaded."""

from capacity._advice import describe
from capacity._counting import LiveBytes
from capacity._fitting import fitted
from capacity._need import Need, cast_once, count, need
from capacity._room import free_host_bytes
