int main(int argc, char **argv) {
  const char *weights_path = "$name.weights";
  const char *input_paths[INPUT_SLOTS] = {0}, *output_paths[OUTPUT_SLOTS] = {0};
  size_t inputs_given = 0, outputs_given = 0;
  int threads = usual_threads((long)model->threads), runs = 0, flag;
  while ((flag = getopt(argc, argv, "w:t:r:i:o:")) != -1) {
    if (flag == 'w') weights_path = optarg;
    else if (flag == 't') threads = atoi(optarg);
    else if (flag == 'r') runs = atoi(optarg);
    else if (flag == 'i' && inputs_given < model->input_count) input_paths[inputs_given++] = optarg;
    else if (flag == 'o' && outputs_given < model->output_count) output_paths[outputs_given++] = optarg;
    else break;
  }
  if (flag != -1 || optind < argc)
    fail("usage", "[-w WEIGHTS] [-t THREADS] [-r RUNS], then -i or -o FILE for each input or output");

  void *weights = read_file(weights_path, model->weights_size);
  check(${name}_check_weights(weights, model->weights_size), weights_path);
  void *inputs[INPUT_SLOTS] = {0}, *outputs[OUTPUT_SLOTS] = {0};
  for (size_t n = 0; n < model->input_count; n++)
    inputs[n] = input_paths[n] ? read_file(input_paths[n], model->inputs[n].size)
                               : default_input(&model->inputs[n]);
  for (size_t n = 0; n < model->output_count; n++) outputs[n] = allocate(model->outputs[n].size);

  struct session session;
  open_session(&session, weights, inputs, outputs, threads);
  run(&session);
  if (runs > 0) time_runs(&session, (size_t)runs);
  close_session(&session);

  for (size_t n = 0; n < model->output_count; n++) {
    print_output(n, &model->outputs[n], outputs[n]);
    if (output_paths[n]) write_file(output_paths[n], outputs[n], model->outputs[n].size);
    free(outputs[n]);
  }
  for (size_t n = 0; n < model->input_count; n++) free(inputs[n]);
  free(weights);
  return 0;
}
