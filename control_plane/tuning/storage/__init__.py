"""What is kept between runs: profiles, journals and tuned configs."""
