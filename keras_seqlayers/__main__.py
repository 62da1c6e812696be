"""`python -m keras_seqlayers` is the `keras-seqlayers` command."""

import sys

from keras_seqlayers_launcher import main

sys.exit(main())
