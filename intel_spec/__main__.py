import sys

from intel_spec.cli.main import main

sys.exit(main())
