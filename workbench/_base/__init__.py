"""What every folder needs: argument checks, atomic files, interrupts and random states."""
