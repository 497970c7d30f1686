"""The KServe and OpenAI front ends, over one request pipeline."""
