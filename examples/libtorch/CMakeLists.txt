# A project of its own: copy the folder anywhere. docs/cpp.md has the commands.
cmake_minimum_required(VERSION 3.25)
project(onepass_example LANGUAGES CXX)

find_package(onepass 0.1 REQUIRED COMPONENTS kernels torch)

add_executable(train_camera train_camera.cpp)
target_link_libraries(train_camera PRIVATE onepass::torch)

add_executable(without_torch without_torch.cpp)
target_link_libraries(without_torch PRIVATE onepass::kernels)
