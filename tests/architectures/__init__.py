"""The architecture sweep: every model of transformers that can be built tiny, against one device."""

import os

# A few default configs and imports would look for files on the hub.
os.environ["HF_HUB_OFFLINE"] = "1"
