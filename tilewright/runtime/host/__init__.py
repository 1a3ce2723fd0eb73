"""What this machine and process have: CPU features, threads, memory and interrupts."""
