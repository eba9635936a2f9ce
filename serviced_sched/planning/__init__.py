"""What should change: scaling, host loss, replacement and their order."""
