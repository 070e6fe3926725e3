"""Damaged files must each give a StepwellError or a right answer."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported

from fuzzing import campaign
from fuzzing.damage.trials import KINDS, LIMITS, prepared

parser = campaign.parser(__doc__, count=2000)
parser.add_argument("--kind", choices=KINDS, help="make every file one of this kind")
parser.add_argument("--keep", metavar="FOLDER", help="where the files of failed trials stay")
arguments = parser.parse_args()
with prepared(arguments.kind, arguments.keep) as trial:
    sys.exit(campaign.conduct(trial, arguments, LIMITS))
