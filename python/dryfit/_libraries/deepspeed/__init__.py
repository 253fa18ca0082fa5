"""DeepSpeed: its launcher starts one rank, ZeRO's real code runs, and its compiled optimizers are stood in for."""
