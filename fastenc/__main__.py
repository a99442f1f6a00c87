import sys

from fastenc.cli import main

sys.exit(main())
