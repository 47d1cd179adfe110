"""This program exits with a message if the settings ask for a device that this machine lacks.

`scopenode serve` runs it before it starts its worker, because the node itself never imports torch.
"""

import sys

from dicom_node.settings import Settings
from models.errors import ScopeNodeError
from models.runtime import Runtime

if __name__ == "__main__":
    try:
        Runtime.from_settings(Settings.load())
    except ScopeNodeError as error:
        print(error)
        sys.exit(1)
